from raynpu.cli import main

main()
