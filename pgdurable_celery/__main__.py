from pgdurable_celery.cli import main

main(prog_name="pgdurable")
