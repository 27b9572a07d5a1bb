from sweep.play.cli import main

main()
