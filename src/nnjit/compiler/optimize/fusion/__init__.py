"""The rules of `fuse`: element-wise work becomes `Map` nodes, which join each other or an epilogue."""
