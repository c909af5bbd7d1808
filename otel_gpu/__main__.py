import sys

from otel_gpu._cli import main

if __name__ == "__main__":
    sys.exit(main())
