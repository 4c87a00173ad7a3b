name: majority
kind: majority
