# NLPCC-2016 Task 4 A: Chinese Weibo posts on five targets.
name: nlpcc
