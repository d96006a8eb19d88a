"""The rules of `optimize`, by subject. `fuse` applies some of them again."""
