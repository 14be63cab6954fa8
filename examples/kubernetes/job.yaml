# Runs examples/allreduce as four ranks, one a pod. docs/launching.md has the commands.
apiVersion: v1
kind: Service
metadata:
  name: allreduce
spec:
  # A headless Service gives each pod a name: allreduce-0.allreduce is rank 0.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: allreduce
---
apiVersion: batch/v1
kind: Job
metadata:
  name: allreduce
spec:
  completionMode: Indexed # JOB_COMPLETION_INDEX is the rank
  completions: 4
  parallelism: 4 # all ranks must run at once
  backoffLimit: 0 # one pod cannot rejoin the others
  template:
    spec:
      subdomain: allreduce
      restartPolicy: Never
      containers:
        - name: rank
          image: hiercoll-allreduce
          imagePullPolicy: IfNotPresent
          env:
            - name: HIER_SIZE
              value: "4" # as completions
            - name: HIER_ADDR
              value: allreduce-0.allreduce:29400
            - name: HIER_TOKEN
              valueFrom:
                secretKeyRef:
                  name: allreduce
                  key: token
