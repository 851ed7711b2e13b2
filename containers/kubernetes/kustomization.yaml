# kubectl apply -k containers/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [daemonset.yaml]
images:
  - name: hrrd
    newName: registry.example.com/hrrd # where you pushed the image
    newTag: latest
#patches:
#  - path: daemonset-nvidia.yaml
#  - path: daemonset-amd.yaml
#  - path: daemonset-crio.yaml
