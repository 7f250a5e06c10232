import sys
from pathlib import Path

# As `lightning.user_module`, the helper would be looked for inside Lightning itself.
sys.path.append(str(Path(__file__).parent))
