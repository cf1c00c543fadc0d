"""FreqPrior as a drop-in for diffusers' text-to-video pipelines. docs/engine.md explains how."""

from freqprior_fast.integrations.diffusers.dropin import disable, enable, find_prior, report

__all__ = ["disable", "enable", "find_prior", "report"]
