name: partner
