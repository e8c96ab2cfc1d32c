from uncertainty_perception.cli.main import main

main()
