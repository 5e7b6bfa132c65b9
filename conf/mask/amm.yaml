name: amm
