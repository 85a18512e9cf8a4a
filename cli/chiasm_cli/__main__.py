from chiasm_cli.main import main

main()
