import sys

from evopuffer.cli.main import main

sys.exit(main())
