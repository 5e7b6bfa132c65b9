name: atss
