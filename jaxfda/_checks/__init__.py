"""The public boundary: users' arguments become arrays, or errors that name the cause."""
