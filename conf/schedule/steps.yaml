name: steps
warmup_steps: 500
# The rate drops tenfold after 11/15 and 14/15 of the run, whatever its length.
drops_after: [11, 14]
of_epochs: 15
