name: tal # task-aligned
