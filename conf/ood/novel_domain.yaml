name: novel_domain # NAS-OoD's generator
