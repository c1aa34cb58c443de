import os
import sys

from tests import campaign
from tests.differential import fuzzer

if __name__ == "__main__":
    os.environ["JAX_NUM_CPU_DEVICES"] = "2"  # inherited by the workers, for programs with a "devices" layer
    sys.exit(campaign.main(fuzzer))
