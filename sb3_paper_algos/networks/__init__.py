"""Network modules that several algorithms share: features extractors, layers and preprocessing."""
