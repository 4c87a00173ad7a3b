name: ensemble
kind: ensemble
members: [tan, svm]  # model names, or {model: NAME, KEY: VALUE} to change a member's settings
second_opinion: null  # a cascade's fallback model, which runs only on the posts with the smallest top-two margin
doubtful_share: 0.15  # the fraction of posts that go to the fallback model, in cross-validation
