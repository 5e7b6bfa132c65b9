name: wandb # offline unless you are logged in
project: drone-ood
entity: null
group: null
run_name: null
