from gpu_sampling.cli import main

raise SystemExit(main())
