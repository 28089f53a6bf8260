name: none
enabled: false
