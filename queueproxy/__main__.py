import sys

from queueproxy.cli import main

sys.exit(main())
