import sys

from tests import campaign
from tests.fuzz import arithmetic, array_loops, batch_axes, fuzzer

MODES = {"arithmetic": arithmetic, "array_loops": array_loops, "batch_axes": batch_axes}

if __name__ == "__main__":
    sys.exit(campaign.main(MODES[sys.argv.pop(1)] if sys.argv[1:] and sys.argv[1] in MODES else fuzzer))
