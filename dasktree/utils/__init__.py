"""General-purpose utilities that are independent of trees: JIT compilation, threads, URLs and files."""
