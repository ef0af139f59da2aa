import sys

from ds_mps.cli import main

sys.exit(main())
