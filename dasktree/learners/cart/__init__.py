"""CART (Breiman et al. 1984), with surrogate splits, linear splits and optional compatibility with rpart."""
