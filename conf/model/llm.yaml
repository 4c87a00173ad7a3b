# A large language model behind an OpenAI-compatible server. If it requires an API key, set STANCELAB_LLM_KEY.
name: llm
kind: llm
url: null  # where the posts are sent, such as http://localhost:11434/v1
llm: null  # the model's name on that server
examples: 0  # the number of labelled few-shot examples in each prompt
instructions: null  # a custom task description; the labels and their definitions follow it
max_characters: 4000  # a longer post is truncated
max_tokens: 2048  # the limit for a constrained response, including any reasoning
temperature: 0.0  # reasoning models often need about 0.6; null: the server's default
reasoning_effort: null  # passed to the server, such as none or low
parallel: 4  # the number of concurrent requests
retries: 5  # after a lost connection, a timeout, a rate limit or a server error
timeout: 300.0  # seconds without a response before a request fails
