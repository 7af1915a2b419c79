from neuron_mixtral.cli.main import main

main()
