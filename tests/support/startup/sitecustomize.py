"""Settings of the garbage collector that make the tests' many Python processes start and end sooner.

scripts/test.sh puts this folder on PYTHONPATH, so Python imports this file in every process. Importing torch and
transformers creates very many objects that are never freed. By default, the collector examines them again and again
during the imports, and then once more at exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
