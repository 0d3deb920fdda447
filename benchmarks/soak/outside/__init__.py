"""Other projects' test suites, as programs that none of us wrote. None is kept in this tree."""
