"""The tests, in folders that mirror the packages. What several of them share is in `support`."""
