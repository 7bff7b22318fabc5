import sys

from rtp_llm_mori.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
