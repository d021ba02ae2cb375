"""The uncertainty of explanations (Tanneru et al., arXiv 2311.03533). Every score is a confidence."""
