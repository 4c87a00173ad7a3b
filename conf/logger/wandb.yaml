name: wandb
mode: ${oc.env:WANDB_MODE,offline}
project: ${oc.env:WANDB_PROJECT,stancelab}
entity: ${oc.env:WANDB_ENTITY,null}
upload_texts: false
