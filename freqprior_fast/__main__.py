"""`python -m freqprior_fast`, which is also what torchrun starts."""

import sys

from freqprior_fast.cli import main

sys.exit(main())
