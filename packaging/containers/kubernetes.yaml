# One Postgres with the sidecar in its pod, under GKE's workload identity: no key is stored anywhere.
# Put in your own images, create the secret "postgres" with a key "password", and grant the roles of
# docs/install.md to this service account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: bq-cdc
automountServiceAccountToken: false
---
apiVersion: v1
kind: Service
metadata:
  name: postgres
spec:
  clusterIP: None
  selector:
    app: postgres
  ports:
    - name: postgres
      port: 5432
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgres
spec:
  serviceName: postgres
  replicas: 1
  selector:
    matchLabels:
      app: postgres
  template:
    metadata:
      labels:
        app: postgres
    spec:
      serviceAccountName: bq-cdc
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsUser: 999
        runAsGroup: 999
        runAsNonRoot: true
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: postgres
          image: registry.example.com/bq-cdc-postgres:17
          env:
            - name: PGDATA
              value: /var/lib/postgresql/data/pgdata
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef:
                  name: postgres
                  key: password
          ports:
            - name: postgres
              containerPort: 5432
          readinessProbe:
            exec:
              command: [pg_isready, --host, 127.0.0.1]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /var/lib/postgresql/data
            - name: socket
              mountPath: /run/bq-cdc
        # It has no probe: a fault in BigQuery must not take Postgres's pod out of service.
        - name: sidecar
          image: registry.example.com/bq-cdc-sidecar:latest
          env:
            - name: BQ_CDC_LOG_FORMAT
              value: json
            - name: BQ_CDC_METRICS_ADDRESS
              value: 0.0.0.0:9487
          ports:
            - name: metrics
              containerPort: 9487
          resources:
            requests:
              cpu: 250m
              memory: 256Mi
            limits:
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: socket
              mountPath: /run/bq-cdc
      volumes:
        - name: socket
          emptyDir:
            medium: Memory
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 20Gi
