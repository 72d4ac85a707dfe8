"""`python -m fgdsl`"""

import sys

from fgdsl.cli import main

sys.exit(main())
