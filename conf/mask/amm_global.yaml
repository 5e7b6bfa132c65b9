name: amm_global
