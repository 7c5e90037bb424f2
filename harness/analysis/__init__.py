"""From recorded facts to results. Pure: no files, clocks or sockets."""
