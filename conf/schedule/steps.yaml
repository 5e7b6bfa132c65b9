name: steps
warmup_steps: 500
# The rate drops tenfold after these shares of the run, whatever its length.
drops_after: ${data.paper.drops_after}
of_epochs: ${data.paper.epochs}
