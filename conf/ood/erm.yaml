name: erm
