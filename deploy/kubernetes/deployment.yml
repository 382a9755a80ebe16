# The server starts only after driftgate has passed on the pod's own node.
# Replace both images and the PersistentVolumeClaim's name with your own.
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: driftgate
data:
  driftgate.toml: |
    [gate.triage]
    model = "/models/triage-encoder"

    # Use the server's own device and precision, because a pass applies only to those.
    [host.cpu]
    device = "cpu"
    precision = "fast"

    [host.gpu]
    device = "cuda"
    precision = "exact"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decision-server
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      # The old pods keep serving while a new one is held back.
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      app: decision-server
  template:
    metadata:
      labels:
        app: decision-server
    spec:
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: driftgate
          image: OWNER/driftgate:0.2.0
          args:
            - check
            - --config=/etc/driftgate/driftgate.toml
            - --host=cpu
            - --label=$(NODE_NAME)
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          # Shows the verdict in `kubectl describe pod`.
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            # For --host=gpu, add `nvidia.com/gpu: 1` here and to the server.
            limits:
              cpu: "2"
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: models
              mountPath: /models
              readOnly: true
            - name: gates
              mountPath: /etc/driftgate
              readOnly: true
            - name: scratch
              mountPath: /tmp
      containers:
        - name: server
          image: OWNER/decision-server:1.0.0
          resources:
            limits:
              cpu: "2"
              memory: 2Gi
          volumeMounts:
            - name: models
              mountPath: /models
              readOnly: true
      volumes:
        - name: models
          persistentVolumeClaim:
            claimName: models
            readOnly: true
        - name: gates
          configMap:
            name: driftgate
        - name: scratch
          emptyDir: {}
