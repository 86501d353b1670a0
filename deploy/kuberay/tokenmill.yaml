# One gateway and its replicas. It needs the KubeRay operator, the image built with EXTRAS=cluster, and:
#   kubectl create secret generic tokenmill --from-literal=TOKENMILL_API_KEY=... \
#     --from-literal=RAY_AUTH_TOKEN=... --from-literal=TOKENMILL_STORE=postgresql://...
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tokenmill
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true # adds a worker pod for each replica that finds no room
  autoscalerOptions:
    env:
      - &auth {name: RAY_AUTH_MODE, value: token}
      - &token {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: tokenmill, key: RAY_AUTH_TOKEN}}}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # no replica runs here
      disable-usage-stats: "true"
    template:
      metadata:
        labels: {app: tokenmill, role: gateway}
      spec:
        enableServiceLinks: false # they would set TOKENMILL_PORT to a URL
        shareProcessNamespace: true # the gateway finds its node by looking for Ray's process
        terminationGracePeriodSeconds: 60
        containers:
          - name: ray
            image: tokenmill:cluster
            env: [*auth, *token]
            resources:
              limits: {cpu: "2", memory: 4Gi}
            volumeMounts:
              - {name: ray, mountPath: /tmp/ray}
            lifecycle:
              preStop: # Ray must outlive the gateway's last answers
                exec: {command: [sleep, "40"]}
          - name: gateway
            image: tokenmill:cluster
            args:
              - serve
              - HuggingFaceTB/SmolLM2-1.7B-Instruct
              - --replicas=1:8
              - --threads=8
              - --ray-address=$(POD_IP):6379
            env:
              - *auth
              - name: POD_IP
                valueFrom:
                  fieldRef: {fieldPath: status.podIP}
            envFrom:
              - secretRef: {name: tokenmill}
            ports:
              - {name: http, containerPort: 8080}
            # Not /health: that waits for a replica, which waits for a worker, which waits for this pod to be ready.
            readinessProbe:
              tcpSocket: {port: http}
            resources:
              limits: {cpu: "2", memory: 2Gi}
            volumeMounts:
              - {name: ray, mountPath: /tmp/ray}
        volumes:
          - {name: ray, emptyDir: {}}
  workerGroupSpecs:
    - groupName: replicas
      replicas: 1
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: {}
      template:
        metadata:
          labels: {app: tokenmill}
        spec:
          enableServiceLinks: false
          containers:
            - name: ray
              image: tokenmill:cluster
              env:
                - *auth
                - *token
                - {name: RAY_worker_niceness, value: "0"}
              resources:
                limits: {cpu: "8", memory: 16Gi} # for a GPU, add nvidia.com/gpu: 1 and build with EXTRAS=cluster,cuda
---
apiVersion: v1
kind: Service
metadata:
  name: tokenmill
spec:
  selector: {app: tokenmill, role: gateway}
  ports:
    - {name: http, port: 8080, targetPort: http}
