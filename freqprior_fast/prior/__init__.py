"""The noise priors: masks, the refinement, the paper's baselines and their covariance."""
