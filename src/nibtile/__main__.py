import sys

from nibtile.cli import main

sys.exit(main())
