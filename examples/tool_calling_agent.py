"""Measure a tool-calling model on an OpenAI-compatible endpoint, through external episodes.

graphjin-env sandbox --external &
python examples/tool_calling_agent.py --policy http://127.0.0.1:8000/v1 --model NAME
"""

import argparse

from graphjin_env import OpenAIPolicy, Runner, chat_agent
from graphjin_env.evaluation import measure

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--env", default="http://127.0.0.1:8090", help="a server started with --external")
    parser.add_argument("--policy", required=True, help="the model's endpoint")
    parser.add_argument("--api-key-env", help="the variable with its key (OPENAI_API_KEY, for OpenAI and this machine)")
    parser.add_argument("--model", required=True)
    parser.add_argument("--limit", type=int, default=10, help="tasks")
    args = parser.parse_args()
    policy = OpenAIPolicy(args.policy, args.model, api_key_env=args.api_key_env)
    with Runner(args.env, agent=chat_agent(policy)) as runner:
        print(measure(runner, tasks=runner.tasks()[: args.limit], repeats=1, label=args.model).summary)
