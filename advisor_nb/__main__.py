"""`python -m advisor_nb` is the `advisor-nb` command."""

from advisor_nb.cli import main

raise SystemExit(main())
