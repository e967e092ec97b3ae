import sys

from fsdpqlora.cli import main

sys.exit(main())
