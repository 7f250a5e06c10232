import sys

from torchtpuemb.cli import main

sys.exit(main())
