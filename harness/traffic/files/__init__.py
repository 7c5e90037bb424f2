"""Reads the rows of a user's file one at a time, whatever its format. It knows nothing of what the rows mean.

limits    how much a file may unpack to, and how large one row may be
columns   finds columns by name, and keeps the names of what is left out
text      plain or gzip text, as lines
csv_rows, json_rows, parquet_rows    one format each
table     the rows of any format, by role, and whole columns of them
"""
