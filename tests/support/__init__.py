"""What the tests share: servers, known trials, and ways to run `bench`."""
